version: 1
apps:
  - appID: orders
    appDirPath: .
    configFilePath: orders.yaml
    command: [python3, orders.py]
  - appID: payments
    appDirPath: .
    configFilePath: payments.yaml
    command: [python3, payments.py]
  - appID: shipping
    appDirPath: .
    command: [python3, shipping.py]
