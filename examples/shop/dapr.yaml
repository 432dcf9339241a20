version: 1
common:
  resourcesPaths: [./resources]
  configFilePath: ./config.yaml
  # The shop uses neither actors nor jobs, so daprd needs neither of Dapr's services.
  placementHostAddress: ""
  schedulerHostAddress: ""
apps:
  - appID: warehouse
    appDirPath: .
    appPort: 6101
    command: [python3, warehouse.py]
  - appID: orders
    appDirPath: .
    command: [python3, orders.py]
