"""Users' data before a model sees them: their units, their gaps, and signs of trouble."""
