from typing import Annotated

from pydantic import BaseModel, Field
from shop import USERS

from skillyard import Context, SkillError, skill


class Contact(BaseModel):
    name: str
    email: str
    wants_email: bool = Field(description="Whether they have agreed to be written to.")


@skill(version="1.0.0", effects="none", allowed_actions=["users.read"], owner="shop-team", category="orders")
def get_user_contact(
    ctx: Context, user_id: Annotated[str, Field(max_length=40, description="From an order, such as u-17.")]
) -> Contact:
    """Look up a customer's name and e-mail address, as in "how do we reach the buyer of this order".
    Not for searching by name.
    """
    if user_id not in USERS:
        raise SkillError(f"There is no customer {user_id}. Take the id from one of their orders.")
    return Contact(**USERS[user_id])
