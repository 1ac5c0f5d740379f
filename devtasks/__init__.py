"""The machinery behind tasks.py: environments, images, test stages. Not part of the wheel."""
