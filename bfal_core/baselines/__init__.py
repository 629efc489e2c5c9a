"""The papers' strategies, and the question protocol that they share."""

# That package lists these strategies and defines their base class, so it must load first.
import bfal_core.strategies  # noqa: F401
