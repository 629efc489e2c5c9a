"""The review pages. They are rendered on the server, and make every change through the API."""

from ml_backend.web import auth
from ml_backend.web.pages import (
    class_list,
    classes,
    division,
    overview,
    pool_map,
    reference,
    rendering,
)

_MODULES = (auth, rendering, overview, class_list, classes, division, pool_map, reference)
routers = [module.router for module in _MODULES]
