package oncrpc

import (
	"cmp"
	"context"
)

// tcpPipeline is the [Pipeline] of TCP.
type tcpPipeline struct {
	calls *tcpCalls
	ready signal // a call has ended

	// Guarded by calls.mu.
	running map[*tcpCall]struct{}
	ended   []*Call
}

func (p *tcpPipeline) Start(calls ...*Call) {
	p.calls.mu.Lock()
	for _, call := range calls {
		if err := p.calls.add(call, p); err != nil {
			call.SetError(err)
			p.ended = append(p.ended, call)
		}
	}
	p.calls.mu.Unlock()
	p.calls.queued.raise()
}

func (p *tcpPipeline) Wait(ctx context.Context, done []*Call) (int, error) {
	for {
		p.calls.mu.Lock()
		n := copy(done, p.ended)
		clear(p.ended[:n])
		p.ended = p.ended[n:]
		idle := len(p.running) == 0
		p.calls.mu.Unlock()
		if n > 0 || idle || len(done) == 0 {
			return n, nil
		}
		select {
		case <-p.ready:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

func (p *tcpPipeline) Cancel(cause error) {
	p.calls.mu.Lock()
	defer p.calls.mu.Unlock()
	for c := range p.running {
		p.calls.fail(c, cmp.Or(cause, context.Canceled))
	}
}
