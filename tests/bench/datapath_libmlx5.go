package main

/*
#cgo CFLAGS: -O2
#cgo noescape post_sends_once
#cgo nocallback post_sends_once
#cgo noescape post_recvs_once
#cgo nocallback post_recvs_once
#cgo noescape poll_once
#cgo nocallback poll_once
#include <infiniband/verbs.h>

enum { MAX_LIST = 16 };

static struct {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	struct ibv_send_wr *sends;
	struct ibv_recv_wr recvs[MAX_LIST];
	struct ibv_sge buffer;
	struct ibv_wc polled[MAX_LIST];
	int batch;
} work = {.buffer = {0x10000, 64, 0x1234}};

static void prepare(void *qp, void *cq, void *sends, int batch)
{
	work.qp = qp, work.cq = cq, work.sends = sends, work.batch = batch;
	for (int i = 0; i < batch; i++)
		work.recvs[i] = (struct ibv_recv_wr){.next = i + 1 < batch ? &work.recvs[i + 1] : NULL, .sg_list = &work.buffer, .num_sge = 1};
}

static inline int post_sends_once(void) { struct ibv_send_wr *refused; return ibv_post_send(work.qp, work.sends, &refused) ? 0 : work.batch; }
static inline int post_recvs_once(void) { struct ibv_recv_wr *refused; return ibv_post_recv(work.qp, work.recvs, &refused) ? 0 : work.batch; }
static inline int poll_once(void) { return ibv_poll_cq(work.cq, work.batch, work.polled); }

static int loop(int polls, int turns)
{
	int requests = 0;
	if (polls == 2)
		while (turns--) {
			requests += post_sends_once();
			requests += post_recvs_once();
			requests += poll_once();
			requests += poll_once();
		}
	else if (polls == 1)
		while (turns--)
			requests += poll_once();
	else if (work.sends)
		while (turns--)
			requests += post_sends_once();
	else
		while (turns--)
			requests += post_recvs_once();
	return requests;
}
*/
import "C"

import (
	"os"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/fakemlx5"
	"github.com/verbena-rdma/verbena/tests/internal/libmlx5"
)

func lockedRig() (*rig, error)   { return libmlx5Rig("0", loopInC) }
func unlockedRig() (*rig, error) { return libmlx5Rig("1", loopInC) }
func cgoRig() (*rig, error)      { return libmlx5Rig("0", loopInGo) }

// libmlx5Rig relies on libmlx5 reading singleThreaded as it opens a device, and
// on each queue keeping the choice that held when it was made.
func libmlx5Rig(singleThreaded string, loop func(op *operation, turns int) (time.Duration, int)) (*rig, error) {
	if err := os.Setenv("MLX5_SINGLE_THREADED", singleThreaded); err != nil {
		return nil, err
	}
	defer func() { _ = os.Unsetenv("MLX5_SINGLE_THREADED") }()
	kernel := fakemlx5.New(fakemlx5.Shape{})
	library, err := libmlx5.Open(kernel)
	if err != nil {
		return nil, err
	}
	r := &rig{kernel: kernel, library: library, loop: func(op *operation, turns int) (time.Duration, int) {
		qp, cq := library.Handles(op.slot(), 0)
		C.prepare(qp, cq, library.SendList(op.sends()), C.int(op.batch))
		return loop(op, turns)
	}}
	return r, r.setUp()
}

// loopInC takes the cost of its one cgo call off the time.
func loopInC(op *operation, turns int) (time.Duration, int) {
	requests := 0
	var marks [3]stopwatch
	for i, n := range [...]int{0, 0, turns} {
		marks[i].start()
		requests = int(C.loop(C.int(op.polls), C.int(n)))
		marks[i].stop()
	}
	return marks[2].read() - marks[1].read(), requests
}

// loopInGo is cgo at its best: the requests are ready in C's memory, and no
// call has an argument to check.
func loopInGo(op *operation, turns int) (time.Duration, int) {
	var requests C.int
	var watch stopwatch
	watch.start()
	for range turns {
		if op.send != nil {
			requests += C.post_sends_once()
		}
		if op.recv {
			requests += C.post_recvs_once()
		}
		for range op.polls {
			requests += C.poll_once()
		}
	}
	watch.stop()
	return watch.read(), int(requests)
}
