"""Quality control: predicting a synthetic CT's error with no real CT."""
