"""What the engine refuses, and why."""


class ConfigError(ValueError):
    """The engine cannot start with this model or these options."""


class RequestError(ValueError):
    """A request that cannot be served as it was written."""


class QueueFull(RuntimeError):
    """Too many requests are waiting; the same one may succeed later."""


class EngineDead(RuntimeError):
    """The engine has stopped, and serves no more requests."""
