"""A synthetic phantom of the fetal four-chamber view, and simulated scanners that image it."""
