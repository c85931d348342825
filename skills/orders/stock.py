from typing import Annotated

from pydantic import BaseModel, Field
from shop import STOCK

from skillyard import Context, SkillError, skill

Sku = Annotated[str, Field(max_length=40, description="Such as KETTLE-1.")]
SHARED = {"version": "1.0.0", "effects": "idempotent", "owner": "shop-team", "category": "orders"}


class Reservation(BaseModel):
    reservation_id: str
    left: int = Field(description="How many can still be reserved.")


@skill(**SHARED, uses=["shop_books"], allowed_actions=["stock.write"])
def reserve_stock(
    ctx: Context, sku: Sku, quantity: Annotated[int, Field(ge=1, description="How many.")] = 1
) -> Reservation:
    """Set goods aside in the warehouse, as in "hold a kettle for this customer". Not for placing an order."""
    return _book(ctx, sku, ctx.idempotency_key, quantity)


@skill(**SHARED, uses=["shop_books"], allowed_actions=["stock.write"])
def release_stock(
    ctx: Context, sku: Sku, reservation_id: Annotated[str, Field(description="From reserve_stock.")]
) -> Reservation:
    """Cancel a reservation, as in "put that kettle back on sale". Not for returned goods."""
    return _book(ctx, sku, reservation_id, 0)


def _book(ctx: Context, sku: str, reservation_id: str, quantity: int) -> Reservation:
    if sku not in STOCK:
        raise SkillError(f"There is no product {sku}. Take the SKU from an order's items.")
    total = ctx.call(
        "shop_books", book=f"stock {sku}", entry=reservation_id, amount=quantity, most=STOCK[sku]
    )
    return Reservation(reservation_id=reservation_id, left=STOCK[sku] - total)
