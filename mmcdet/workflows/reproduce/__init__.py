"""Running the papers' tables, and setting our figures beside theirs."""
