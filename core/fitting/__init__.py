"""Fitting all the models of a workflow to one PC: planning, calibrating, converting and proving."""
