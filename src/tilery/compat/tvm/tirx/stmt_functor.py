"""`tilery.tvm.tirx.stmt_functor`."""

from tilery.ir import post_order_visit

__all__ = ["post_order_visit"]
