"""Prompts for the benchmarks of speculative decoding: tasks that edit or quote their input, and open-ended chat."""

_CODE = '''def load_orders(path, minimum=0):
    """Reads orders from a file, one on each line."""
    orders = []
    with open(path) as handle:
        for line in handle:
            name, count, price = line.strip().split(",")
            if int(count) < minimum:
                continue
            orders.append({"name": name, "count": int(count), "price": float(price)})
    return orders


def total_price(orders, discount=0.0):
    total = 0.0
    for order in orders:
        total += order["count"] * order["price"]
    return round(total * (1 - discount), 2)
'''
_LETTER = (
    "Dear tenants, the water in the north building will be turned off on Tuesday from nine in the morning until about "
    "three in the afternoon, while the old pipes under the stairs are replaced. Please fill a few bottles the night "
    "before, and do not start a washing machine on that day. The workers will need to enter the cellar, so move any "
    "bicycles away from the door. If the work takes longer than planned, we will put a notice in the hall. Anyone who "
    "needs help carrying water can call the office, which is open on Tuesday until six."
)
_TYPOS = (
    "The ferry leaves the harbour every hour, and the crossing takes abuot forty minutes in calm weather. Tickets can "
    "be bought on board, but in summer it is wise to resevre a place for a car. Dogs travel free and must stay on the "
    "upper deck. From the landing a path leads along the cliffs to the old lighthouse, were a small museum tells the "
    "story of the island. The last boat back departs at eight, and there is no hotel for those who miss it."
)
_SETTINGS = """{
  "service": "billing",
  "port": 8080,
  "database": {"host": "db.internal", "name": "invoices", "pool_size": 12, "timeout_seconds": 30},
  "retries": {"count": 5, "first_wait_seconds": 2, "backoff": "exponential"},
  "features": ["reminders", "refunds", "monthly_reports"],
  "logging": {"level": "info", "format": "json", "keep_days": 14}
}"""
_RULES = """1. Members may borrow up to six books at a time, for three weeks each.
2. A loan can be renewed twice, unless another member has asked for the book.
3. Maps, dictionaries and anything printed before 1900 must stay in the reading room.
4. Food is not allowed, but drinks with a lid may be taken to the tables by the window.
5. A lost book is charged at its price, plus a fee for ordering a new copy.
6. Children under ten must come with an adult, except during the Saturday story hour."""

EDITS = [
    f"Rename the variable `total` to `amount` in this code, and give the whole code back.\n\n```python\n{_CODE}```",
    f"Add type hints to this code, and give the whole code back.\n\n```python\n{_CODE}```",
    f"Rewrite this letter with Thursday in place of Tuesday. Change nothing else.\n\n{_LETTER}",
    f"Correct the spelling mistakes in this text, and give the whole text back.\n\n{_TYPOS}",
    f"Change the port to 9000 in this JSON, and give the whole JSON back.\n\n```json\n{_SETTINGS}\n```",
    f"Repeat these rules word for word.\n\n{_RULES}",
]

CHATS = [
    "Why do leaves change colour in autumn?",
    "Tell me a story about a lighthouse keeper who is afraid of the dark.",
    "What should I think about before adopting a dog?",
    "Explain inflation to someone who has never studied economics.",
    "How can I get better at cooking without following recipes?",
    "Describe life in a medieval port town.",
    "What are the arguments for and against working from home?",
    "How does a bicycle stay upright?",
    "Write a letter to a friend who has moved abroad.",
    "Why do we dream?",
    "Suggest how to spend a rainy weekend with two children.",
    "What made the printing press so important?",
    "How do vaccines teach the body to fight a disease?",
    "Give me advice for my first job interview.",
    "What would change if the Moon disappeared?",
    "Describe how jazz began.",
]
