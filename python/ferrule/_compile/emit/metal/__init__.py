"""The Metal Shading Language emitter.

source   the entry point, and the dialect of one thread's code
plan     where a kernel's tiles lie
tiles    the steps on tiles, as calls of kernels/metal/fragments.h and slabs.h
"""
