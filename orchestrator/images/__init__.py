"""A request's images: fetching them, finding out what room they take, and sending them to a target that asks."""
