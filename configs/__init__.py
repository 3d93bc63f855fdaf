"""The configs that ship with the package, installed as `puffer_ext.configs`."""
