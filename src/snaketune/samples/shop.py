"""A shop's database, and questions about it in Spider's layout."""

import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

FOLDER = Path("data/shop")
CITIES = ["Lisbon", "Oslo", "Turin", "Leeds", "Ghent", "Lyon", "Graz", "Malmo", "Porto", "Basel", "Cork", "Riga"]
CATEGORIES = ["toys", "books", "tools", "garden", "kitchen", "sports", "music", "office", "lighting", "shoes"]
STATUSES = ["paid", "shipped", "returned", "cancelled", "open", "late"]
NUMBERS = list(range(10, 95, 5))

QUESTIONS: list[tuple[list[str], str, list[str] | list[int]]] = [
    (
        ["How many customers live in {}?", "Count the customers from {}.", "What is the number of customers in {}?"],
        "SELECT count(*) FROM customers WHERE city = '{}'",
        CITIES,
    ),
    (
        ["List the names of customers in {}.", "Who are our customers in {}?", "Name the customers who live in {}."],
        "SELECT name FROM customers WHERE city = '{}'",
        CITIES,
    ),
    (
        ["What is the average price in {}?", "Give the mean price of {} products.", "How much is {} on average?"],
        "SELECT avg(price) FROM products WHERE category = '{}'",
        CATEGORIES,
    ),
    (
        ["Which product in {} costs most?", "Name the dearest product in {}.", "What is the priciest item in {}?"],
        "SELECT name FROM products WHERE category = '{}' ORDER BY price DESC LIMIT 1",
        CATEGORIES,
    ),
    (
        ["Which products cost less than {}?", "List the products cheaper than {}.", "Name products priced below {}."],
        "SELECT name FROM products WHERE price < {}",
        NUMBERS,
    ),
    (
        ["How many customers are older than {}?", "Count the customers over {}.", "How many customers are over {}?"],
        "SELECT count(*) FROM customers WHERE age > {}",
        NUMBERS[2:-2],
    ),
    (
        ["What is the total quantity of {} orders?", "Add up the quantity of {} orders.", "How many units are {}?"],
        "SELECT sum(quantity) FROM orders WHERE status = '{}'",
        STATUSES,
    ),
]


def write(folder: Path = FOLDER) -> None:
    (folder / "database" / "shop").mkdir(parents=True)
    _write_database(folder / "database" / "shop" / "shop.sqlite")
    rows = [
        {"db_id": "shop", "question": wording.format(value), "query": query.format(value), "meaning": f"{kind}:{value}"}
        for kind, (wordings, query, values) in enumerate(QUESTIONS)
        for value in values
        for wording in wordings
    ]
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_database(path: Path) -> None:
    draw = random.Random(0)
    tables: dict[str, list[tuple[int | str | float, ...]]] = {
        "customers(id INTEGER PRIMARY KEY, name, city, age)": [
            (n, f"customer {n}", draw.choice(CITIES), draw.randint(18, 88)) for n in range(150)
        ],
        "products(id INTEGER PRIMARY KEY, name, category, price)": [
            (n, f"product {n}", draw.choice(CATEGORIES), cents / 100)
            for n, cents in enumerate(draw.sample(range(200, 9900), 100))
        ],
        "orders(id INTEGER PRIMARY KEY, product_id REFERENCES products, status, quantity)": [
            (n, draw.randrange(100), draw.choice(STATUSES), draw.randint(1, 9)) for n in range(200)
        ],
    }
    with closing(sqlite3.connect(path)) as database, database:
        for table, rows in tables.items():
            database.execute(f"CREATE TABLE {table}")
            database.executemany(f"INSERT INTO {table.partition('(')[0]} VALUES (?, ?, ?, ?)", rows)


if __name__ == "__main__":
    write()
