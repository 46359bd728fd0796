"""The runners, and the parts that they share."""
