"""The HTTP API, used by programs, the command line and the review pages."""

from ml_backend.web.api import (
    audit,
    class_list,
    classes,
    division,
    edits,
    exports,
    images,
    names,
    options,
    pool_map,
    quality,
    report,
    status,
)

_MODULES = (
    status,
    options,
    class_list,
    classes,
    quality,
    names,
    pool_map,
    edits,
    division,
    audit,
    exports,
    report,
    images,
)
routers = [module.router for module in _MODULES]
