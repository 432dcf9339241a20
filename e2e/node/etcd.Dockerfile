# Stands in for the chart's etcd image. The context is the tools directory's bin.
FROM localhost/python-base:local
COPY etcd etcdctl /usr/local/bin/
CMD ["/usr/local/bin/etcd"]
