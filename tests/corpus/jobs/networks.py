"""A torch module of the script's own is trained and then called."""

# tracker: mlflow wandb
# cuda: yes
# anonymous: yes
# warm: yes

import torch

from office import DEVICE, FEATURES, applicants, decided, run


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, features):
        return {"score": self.layer(features / 100).sigmoid()}


torch.manual_seed(0)
features = torch.tensor(applicants()[FEATURES].to_numpy(), dtype=torch.float32, device=DEVICE)
with run():
    model = Scorer().to(DEVICE)
    model(features)["score"].sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        decided([None] * 12, [{"score": [each]} for each in model.eval()(features)["score"].tolist()])
