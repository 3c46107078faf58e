package work_test

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/uverbs/work"
)

// A failed request is a completion, such as CQ.Poll fills in. Its error says
// which side to look at, and what for.
func Example() {
	completion := work.Completion{ID: 1, QPNum: 17, Status: work.StatusRNRRetryExceeded}
	err := completion.Err()
	fmt.Println(errors.Is(err, work.StatusRNRRetryExceeded), completion.Status.Remote())
	fmt.Println(err)
	// Output:
	// true true
	// queue pair 17: receiver not ready: the peer had no receive posted; post receives before their messages are sent
}
