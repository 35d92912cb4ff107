"""Estimators as declarations, and their exact moments."""
