package main

import (
	"testing"

	"github.com/verbena-rdma/verbena/examples/internal/meettest"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestMain(m *testing.M) { rdmatest.Main(m) }

func TestBothSides(t *testing.T) {
	meettest.Check(t, oneSided, `"hello from the client" and the count 1`, `"hello from the server" and the count 0`)
}
