"""The round: one loop for each target replica, over all the sequences that share its passes."""
