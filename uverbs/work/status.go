package work

import "strconv"

// Status is the outcome of a request, with the values of the kernel's
// ib_wc_status. Any but Success is an error, and puts a connected queue pair
// in the error state.
type Status uint8

// The outcomes. The Error method gives the cause and the cure of each.
const (
	Success                    Status = 0
	StatusLocalLength          Status = 1
	StatusLocalQPOperation     Status = 2
	StatusLocalProtection      Status = 4
	StatusFlushed              Status = 5
	StatusBind                 Status = 6
	StatusBadResponse          Status = 7
	StatusLocalAccess          Status = 8
	StatusRemoteInvalidRequest Status = 9
	StatusRemoteAccess         Status = 10
	StatusRemoteOperation      Status = 11
	StatusRetryExceeded        Status = 12
	StatusRNRRetryExceeded     Status = 13
	StatusRemoteAbort          Status = 16
	StatusFatal                Status = 19
	StatusResponseTimeout      Status = 20
	StatusGeneral              Status = 21
)

type statusText struct {
	name   string
	remote bool
	advice string
}

var statusTexts = map[Status]statusText{
	Success:                    {"success", false, "nothing failed"},
	StatusLocalLength:          {"local length error", false, "a message was longer than this side's receive buffers or the port allows; post larger buffers or send less"},
	StatusLocalQPOperation:     {"local queue pair error", false, "this side's device could not run the request; check its opcode and keys against the queue pair, and on rxe that the link is up and has a route"},
	StatusLocalProtection:      {"local protection error", false, "a buffer on this side lies outside its region or lacks LocalWrite; check the SGE, its key and its protection domain"},
	StatusFlushed:              {"flushed", false, "this side's queue pair was in the error state; look for an earlier failed completion or a disconnect"},
	StatusBind:                 {"window bind error", false, "this side's device refused a bind or an invalidation; check the window's key and state, and on rxe that its region has WindowBind (rxe also fails so when it resends a lost packet)"},
	StatusBadResponse:          {"bad response", true, "the peer answered with an unexpected packet; connect again"},
	StatusLocalAccess:          {"local access error", true, "the peer wrote to memory that this side had not opened to it; check the key and range that it was given"},
	StatusRemoteInvalidRequest: {"remote invalid request", true, "the peer refused the request; check its receive buffer's size, its queue pair's rights and read depth, and an atomic's alignment"},
	StatusRemoteAccess:         {"remote access error", true, "the peer refused the key; check that it is still valid, covers the range and grants this right"},
	StatusRemoteOperation:      {"remote operation error", true, "the peer's device could not complete the request; check the peer's receive buffers and completions"},
	StatusRetryExceeded:        {"retries exceeded", true, "the peer did not answer; check that it is up and connected, and that the network passes RDMA at this MTU"},
	StatusRNRRetryExceeded:     {"receiver not ready", true, "the peer had no receive posted; post receives before their messages are sent"},
	StatusRemoteAbort:          {"remote abort", true, "the peer gave up the operation; check the peer's completions"},
	StatusFatal:                {"fatal error", false, "this side's device failed; see the kernel log"},
	StatusResponseTimeout:      {"response timeout", true, "the peer did not answer in time; check that it is up"},
	StatusGeneral:              {"general error", false, "this side's device gave no cause; see the kernel log"},
}

// String returns a short name.
func (s Status) String() string {
	if text, ok := statusTexts[s]; ok {
		return text.name
	}
	return "status " + strconv.Itoa(int(s))
}

// Error returns the name, the side that failed, the cause and the cure.
func (s Status) Error() string {
	text, ok := statusTexts[s]
	if !ok {
		text = statusTexts[StatusGeneral]
	}
	return s.String() + ": " + text.advice
}

// Remote tells whether the failure lies with the peer or the path to it.
func (s Status) Remote() bool { return statusTexts[s].remote }
