"""`tilery.carver.template`."""

from tilery.compat.refusals import LIST_THE_CONFIGS, refused

__all__ = ["MatmulTemplate"]

MatmulTemplate = refused("carver.template.MatmulTemplate", LIST_THE_CONFIGS)
