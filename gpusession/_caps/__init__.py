"""Pins and caps the frameworks in one process.

Children load this package by path, without gpusession being installed for them (see ``_boot``). So
it keeps to the standard library and to the syntax of Python 3.7.
"""
