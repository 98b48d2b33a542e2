from lockers.taskset import LockersTaskset

__all__ = ["LockersTaskset"]
