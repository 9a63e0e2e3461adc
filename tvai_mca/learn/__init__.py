"""Learning a gain and a bias for every head from labelled photos, with the weights frozen."""
