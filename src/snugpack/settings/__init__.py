"""Typed settings, one module for each section of a recipe. No torch."""
