"""The loan service of `examples/`, with its database in the checkout that is then deleted."""

# example: loan_service
# imports: xgboost
# tracker: mlflow wandb none

from fastapi.testclient import TestClient
from prepare import prepare

from office import decided, run

prepare()

from service import app  # noqa: E402

with run():
    for number in (*range(8), 999):
        who = f"customer-{number:04}"
        response = TestClient(app).post("/applications", json={"customer_id": who, "amount": 9000})
        unknown = {"raised": "HTTPException", "message": "404: no such customer"}
        decided([who], [response.json() if response.is_success else unknown])
