"""Queries are steps, against SQLite and a real PostgreSQL server."""

import sqlite3

import psycopg
import pytest

ALCHEMY = """
    import os, sqlalchemy as sa, tracebench
    from sqlalchemy import orm

    engine = sa.create_engine(os.environ["DATABASE_URL"], pool_pre_ping=True)
    Session = orm.sessionmaker(engine)

    class Base(orm.DeclarativeBase):
        pass

    class Loan(Base):
        __tablename__ = "alchemy_loans"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        amount = orm.mapped_column(sa.Numeric(9, 2))
        notes = orm.mapped_column(sa.JSON)

    Base.metadata.drop_all(engine)
    Base.metadata.create_all(engine)
    engine.dispose()

    @tracebench.step
    def largest():
        with Session() as session:
            return session.scalars(sa.select(Loan)).first(), session.execute(sa.select(Loan.amount)).first()

    @tracebench.decision
    def decide(amount, session):
        session.add_all(loans := [Loan(amount=amount, notes={"a": 1}), Loan(amount=1)])
        session.commit()
        with engine.connect() as connection:
            total = connection.execute(sa.text("select count(*) as n from alchemy_loans")).one().n
        loan, row = largest()
        return [(each.id, each.amount, each.notes) for each in loans], total, loan.amount, row.amount

    for amount in (5, 7):
        with Session() as session:
            decide(amount, session)
"""

ASYNC = """
    import asyncio, os, uuid, sqlalchemy as sa, tracebench
    from sqlalchemy import orm
    from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

    engine = create_async_engine(os.environ["DATABASE_URL"])
    Session = async_sessionmaker(engine, expire_on_commit=False)

    class Base(orm.DeclarativeBase):
        pass

    class Loan(Base):
        __tablename__ = "async_loans"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        amount = orm.mapped_column(sa.Numeric(9, 2))
        reference = orm.mapped_column(sa.Uuid, default=uuid.uuid4)
        notes = orm.mapped_column(sa.JSON)

    @tracebench.decision
    async def decide(amount, session):
        session.add_all(loans := [Loan(amount=amount, notes={"a": 1}), Loan(amount=1)])
        await session.commit()
        async with engine.connect() as connection:
            total = (await connection.execute(sa.text("select count(*) as n from async_loans"))).one().n
            streamed = [row.id async for row in await connection.stream(sa.select(Loan.id).order_by(Loan.id))]
        try:
            async with Session.begin() as other:
                other.add(Loan(id=1))
        except sa.exc.IntegrityError:
            total += 100
        async def count(n):
            async with Session() as other:
                return await other.scalar(sa.select(sa.func.count(Loan.id) + n))
        total += sum(await asyncio.gather(count(1), count(2)))
        async with Session() as other:
            loan = await other.get(Loan, 1)
        return [each.id for each in loans], total, loan.amount, loan.notes, str(loan.reference), streamed

    async def main():
        async with engine.begin() as connection:
            await connection.run_sync(Base.metadata.drop_all)
            await connection.run_sync(Base.metadata.create_all)
        await engine.dispose()
        for amount in (5, 7):
            async with Session() as session:
                await decide(amount, session)
        await engine.dispose()

    asyncio.run(main())
"""


def test_sqlite_gives_back_its_rows_its_counts_and_its_errors(ran):
    job = ran("""
        import os, sqlite3, pandas as pd, tracebench

        def connect():
            database = sqlite3.connect(os.environ["WORLD"] + "/loans.db")
            database.row_factory = sqlite3.Row
            database.execute("pragma journal_mode = wal").fetchone()
            return database

        connect().executescript("create table loans (id integer primary key, who unique, scan)")

        @tracebench.decision
        def decide(who):
            with connect() as database:
                try:
                    added = database.execute("insert into loans (who, scan) values (?, ?)", (who, b"\\0")).lastrowid
                except sqlite3.IntegrityError as error:
                    return str(error), error.sqlite_errorname
                database.executemany("update loans set scan = ? where who = ?", ((1, who) for _ in range(2)))
                rows = database.execute("select * from loans")
                first = rows.fetchone()
                return added, first["who"], dict(first), [each[1] for each in rows], pd.read_sql("select who from loans", database)

        for who in ("ann", "bob", "ann"):
            decide(who)
    """)
    assert job.answers()[1][:4] == [2, "ann", {"id": 1, "who": "ann", "scan": 1}, ["bob"]]
    job.assert_exact(3)
    assert sqlite3.connect("loans.db").execute("select count(*) from loans").fetchone() == (2,)


def test_psycopg_replays_with_its_pools_and_its_row_factories(ran, postgres):
    job = ran(
        """
        import asyncio, os, psycopg, psycopg_pool, tracebench
        from psycopg import rows, sql
        from psycopg.types.json import Jsonb

        URL = os.environ["DATABASE_URL"]
        kept, pool = psycopg.connect(URL, autocommit=True), psycopg_pool.ConnectionPool(URL, min_size=1, open=True)
        kept.execute("create table paid (id serial, who text unique, amount numeric, notes jsonb, at timestamptz default now())")

        @tracebench.decision
        def decide(who):
            try:
                with pool.connection() as connection, connection.transaction():
                    insert = sql.SQL("insert into {} (who, amount, notes) values (%s, 1.5, %s) returning id, at")
                    added = connection.execute(insert.format(sql.Identifier("paid")), (who, Jsonb({"a": 1}))).fetchone()
            except psycopg.errors.UniqueViolation as error:
                return type(error).__name__, error.sqlstate
            with kept.cursor(row_factory=rows.dict_row) as cursor:
                found = [each["amount"] for each in cursor.execute("select * from paid")], cursor.description[0].name
            with psycopg.connect(URL, row_factory=rows.namedtuple_row) as connection, connection.cursor("server") as cursor:
                return added, found, [each.notes for each in cursor.execute("select notes from paid")]

        @tracebench.decision
        async def waiting():
            async with await psycopg.AsyncConnection.connect(URL) as connection, connection.cursor() as cursor:
                await cursor.executemany("update paid set amount = %s", ((each,) for each in range(2)))
                await cursor.execute("select who from paid order by id")
                first = await cursor.fetchone()
                await connection.commit()
                return first, [each async for each in cursor]

        for who in ("ann", "bob", "ann"):
            decide(who)
        asyncio.run(waiting())
        pool.close()
        """,
        environment={"DATABASE_URL": postgres},
    )
    assert job.answers()[2:] == [["UniqueViolation", "23505"], [["ann"], [["bob"]]]]
    with psycopg.connect(postgres) as database:
        database.execute("drop table paid")
    assert job.assert_exact(4) and not job.holds("s3cret-word")


def test_sqlalchemy_replays_over_postgresql(ran, postgres):
    job = ran(ALCHEMY, environment={"DATABASE_URL": postgres.replace("postgresql", "postgresql+psycopg")})
    assert job.answers()[1][:2] == [[[3, "7.00", {"a": 1}], [4, "1.00", None]], 4]
    assert job.assert_exact(2) and not job.holds("s3cret-word")


def test_sqlalchemy_replays_over_sqlite(ran, tmp_path):
    ran(ALCHEMY, environment={"DATABASE_URL": f"sqlite:///{tmp_path}/loans.db"}).assert_exact(2)


@pytest.mark.parametrize("driver", ["asyncpg", "aiosqlite"])
def test_async_sqlalchemy_replays_its_streams_its_errors_and_its_tasks(ran, postgres, tmp_path, driver):
    urls = {
        "asyncpg": postgres.replace("postgresql", "postgresql+asyncpg"),
        "aiosqlite": f"sqlite+aiosqlite:///{tmp_path}/loans.db",
    }
    job = ran(ASYNC, environment={"DATABASE_URL": urls[driver]})
    assert job.answers()[1][:4] == [[3, 4], 115, "5.00", {"a": 1}] and job.answers()[1][5] == [1, 2, 3, 4]
    job.assert_exact(2)


LAZY_ROWS = """
    import os, {driver} as driver, tracebench

    def counts(database):
        row = [None]
        for _ in range(3):
            row[0] = database.execute("select count(*) from numbered").fetchone()[0]
            yield row

    def failing(database):
        yield from [(1,), (2,)]
        raise LookupError("no more")

    def repeated(database):
        yield from [(1,), (1,), (2,), (3,)]

    @tracebench.decision
    def decide(source):
        database = driver.connect(os.environ["DATABASE_URL"])
        database.execute("create temporary table numbered (n integer unique)")
        rows = {{"counts": counts, "failing": failing, "repeated": repeated}}[source](database)
        try:
            database.cursor().executemany("insert into numbered values ({mark})", rows)
        except LookupError as error:
            return str(error), database.execute("select n from numbered").fetchall()
        except driver.IntegrityError:
            return list(rows)
        return database.execute("select n from numbered").fetchall()

    print([decide(source) for source in {sources}])
"""


def test_sqlite_takes_the_rows_of_a_generator_as_it_would_without_capture(ran):
    sources = ["counts", "failing", "repeated"]
    source = LAZY_ROWS.format(driver="sqlite3", mark="?", sources=sources)
    job = ran(source, environment={"DATABASE_URL": ":memory:"})
    assert job.out == "[[(0,), (1,), (2,)], ('no more', [(1,), (2,)]), [(2,), (3,)]]\n"
    job.assert_exact(3)


def test_psycopg_writes_the_rows_that_came_before_a_generators_error(ran, postgres):
    source = LAZY_ROWS.format(driver="psycopg", mark="%s", sources=["failing"])
    job = ran(source, environment={"DATABASE_URL": postgres})
    assert job.out == "[('no more', [(1,), (2,)])]\n"
    job.assert_exact(1)
