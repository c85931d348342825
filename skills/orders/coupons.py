from typing import Annotated

from pydantic import BaseModel, Field

from skillyard import Context, skill

MOST_EUROS_A_CUSTOMER = 50

Customer = Annotated[str, Field(max_length=40, description="From an order, such as u-17.")]
SHARED = {"version": "1.0.0", "effects": "idempotent", "owner": "shop-team", "category": "orders"}


class Coupon(BaseModel):
    code: str
    total_euros: int = Field(description="Of all the coupons that the customer now holds.")


@skill(**SHARED, uses=["shop_books"], allowed_actions=["coupons.write"])
def issue_coupon(
    ctx: Context, user_id: Customer, euros: Annotated[int, Field(ge=1, description="Its value.")]
) -> Coupon:
    """Give a customer a voucher, as in "offer her ten euros off for the trouble". Not for refunds."""
    return _book(ctx, user_id, f"SORRY-{ctx.idempotency_key[-10:].upper()}", euros)


@skill(**SHARED, uses=["shop_books"], allowed_actions=["coupons.write"])
def revoke_coupon(
    ctx: Context, user_id: Customer, code: Annotated[str, Field(description="From issue_coupon.")]
) -> Coupon:
    """Make a voucher worthless, as in "cancel the code that we sent by mistake". Not for refunds."""
    return _book(ctx, user_id, code, 0)


def _book(ctx: Context, user_id: str, code: str, euros: int) -> Coupon:
    book = f"coupons {user_id}"
    total = ctx.call("shop_books", book=book, entry=code, amount=euros, most=MOST_EUROS_A_CUSTOMER)
    return Coupon(code=code, total_euros=total)
