"""How a picture is resized, cropped and altered, and which pictures share a canvas."""
