"""Geometry for the SVG that the templates draw."""
