"""The programs behind `tilery.ops`. Those that are plain loops take a default schedule."""
