"""What a bank can add to the model of any architecture: negatives, classes added after fitting, and text queries."""
