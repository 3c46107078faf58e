package main

import (
	"fmt"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/verbena-rdma/verbena/cmd/rpcping/internal/load"
	"github.com/verbena-rdma/verbena/internal/cli"
)

const (
	progressDelay = 700 * time.Millisecond
	progressSteps = 1000
)

// showProgress draws a bar on a terminal, once a run has turned out to be long.
func (p *pinger) showProgress(config *load.Config) (erase func()) {
	if !cli.IsTerminal(p.stderr) || p.trace {
		return func() {}
	}
	var bar *progressbar.ProgressBar
	limit := config.Limit
	config.Progress = func(calls int64, elapsed time.Duration) {
		if elapsed < progressDelay {
			return
		}
		if bar == nil {
			bar = progressbar.NewOptions(progressSteps, progressbar.OptionSetWriter(p.stderr), progressbar.OptionSetWidth(24),
				progressbar.OptionClearOnFinish(), progressbar.OptionSetPredictTime(false), progressbar.OptionSetElapsedTime(false))
		}
		var done float64
		if limit.Calls > 0 {
			done = float64(calls) / float64(limit.Calls) / float64(p.threads)
		}
		if limit.Duration > 0 {
			done = max(done, float64(elapsed)/float64(limit.Duration))
		}
		bar.Describe(fmt.Sprintf("%s, %s calls/s", counted(calls, "call"), figure(float64(calls)/elapsed.Seconds())))
		_ = bar.Set(min(int(done*progressSteps), progressSteps-1)) // a terminal that fails loses only the bar
	}
	return func() {
		if bar != nil {
			_ = bar.Finish()
		}
	}
}
