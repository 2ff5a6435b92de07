"""Steps in before each call that changes the file system."""

import os

CALLS = ("pwrite", "ftruncate", "fsync", "replace", "mkdir", "unlink", "rmdir")


def before_each_call(hook, patch=setattr):
    for name, real in {name: getattr(os, name) for name in CALLS}.items():

        def call(*arguments, name=name, real=real, **options):
            hook(name, arguments)
            return real(*arguments, **options)

        patch(os, name, call)
