"""Speed and memory, measured on made-up data with random weights, so that nothing is downloaded."""
