"""Has moved to `verl_ext.data.sources.objects`."""

from importlib import import_module

read_object = import_module("verl_ext.data.sources.objects").read_object
