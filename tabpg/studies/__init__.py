"""Jobs that combine the truth with samples: compare, train and sweep."""
