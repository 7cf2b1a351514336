"""Predicting signals step by step, each from its own earlier outputs if those are fed back."""
