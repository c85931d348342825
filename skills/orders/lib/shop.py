"""A sample shop, in place of the database or API that real skills would ask."""

USERS = {
    "u-17": {"name": "Ada Berg", "email": "ada.berg@example.com", "wants_email": True},
    "u-18": {"name": "Li Wei", "email": "li.wei@example.com", "wants_email": False},
}

_KETTLE = {"sku": "KETTLE-1", "name": "Electric kettle", "quantity": 1}
_MUGS = {"sku": "MUG-4", "name": "Stoneware mug", "quantity": 4}

ORDERS = {
    "A-1001": {"user_id": "u-17", "status": "shipped", "tracking": "TRK-550012", "items": [_KETTLE, _MUGS]},
    "A-1002": {"user_id": "u-17", "status": "packing", "tracking": None, "items": [_MUGS]},
    "A-1003": {"user_id": "u-18", "status": "shipped", "tracking": "TRK-550034", "items": [_KETTLE]},
}

STOCK = {"KETTLE-1": 5, "MUG-4": 40}
