from typing import Annotated, Literal

from pydantic import BaseModel, Field
from shop import ORDERS

from skillyard import Context, SkillError, skill


class Item(BaseModel):
    sku: str
    name: str
    quantity: int


class Order(BaseModel):
    order_id: str
    user_id: str
    status: Literal["packing", "shipped"]
    tracking: str | None = Field(description="The carrier's number, once it has shipped.")
    items: list[Item]


@skill(version="1.0.0", effects="none", allowed_actions=["orders.read"], owner="shop-team", category="orders")
def get_order_detail(
    ctx: Context, order_id: Annotated[str, Field(max_length=40, description="Such as A-1001.")]
) -> Order:
    """Look up an order's status, items and tracking number, as in "where is order A-1001".
    Not for finding an order by its customer.
    """
    if (order := ORDERS.get(order_id := order_id.strip().upper())) is None:
        raise SkillError(f"There is no order {order_id}. Ask the user to check the number.")
    return Order(order_id=order_id, **order)
