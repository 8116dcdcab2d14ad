"""The shipped configs. The wheel holds this folder as `sct.configs`."""
