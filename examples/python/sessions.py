"""Web sessions, in a type that is made with:

ebb type create sessions --backend-object-ttl 30m --allow-mult false
"""

import secrets
from typing import Any

import ebb


class Sessions:
    def __init__(self, gateways: str) -> None:
        self.bucket = ebb.connect(gateways).bucket("sessions/web", ebb.JSON)

    def log_in(self, user: str) -> str:
        self.bucket.put(key := secrets.token_urlsafe(), [], indexes={"user": user})
        return key

    def cart(self, key: str) -> Any:
        """None once the session has ended. Each read restarts its 30 minutes."""
        return found.value if (found := self.bucket.get(key, touch=True)) else None

    def add_to_cart(self, key: str, item: str) -> Any:
        return self.bucket.update(key, lambda cart: [*cart, item])

    def log_out_everywhere(self, user: str) -> None:
        self.bucket.delete_where("user", user)
