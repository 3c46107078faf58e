package main

import (
	"testing"

	"github.com/verbena-rdma/verbena/examples/internal/meettest"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestMain(m *testing.M) { rdmatest.Main(m) }

func TestBothSides(t *testing.T) {
	meettest.Check(t, pingPong, `^1000 round trips`, `^1000 round trips`)
}
