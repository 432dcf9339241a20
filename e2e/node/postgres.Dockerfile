# Stands in for the postgres image, as far as the example uses it. The context is a conda prefix.
FROM localhost/python-base:local
COPY . /opt/postgresql
RUN useradd --system --uid 999 postgres
ENV PATH=/opt/postgresql/bin:$PATH PGDATA=/var/lib/postgresql/data
CMD ["bash", "-ec", "if [ ! -d $PGDATA ]; then initdb --pwfile <(echo \"$POSTGRES_PASSWORD\"); echo 'host all all all scram-sha-256' >> $PGDATA/pg_hba.conf; fi; exec postgres -h '*' -k /tmp"]
STOPSIGNAL SIGINT
