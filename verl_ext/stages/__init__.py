"""What the training loop calls: the feed of batches, validation and saving."""
