"""Importing this asks py-cpuinfo once. It spins for a second, and DeepSpeed asks twice for each native optimizer."""

import functools

import cpuinfo

cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
cpuinfo.get_cpu_info()
