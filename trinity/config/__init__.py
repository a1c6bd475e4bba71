"""The project file and provider presets."""
